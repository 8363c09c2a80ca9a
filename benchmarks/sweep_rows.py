"""The rows of the sweep: single ops and a few whole models, with the shapes of real models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Input:
    shape: Sequence[int]
    dtype: str = "float32"
    high: int = 0  # Of integers.
    order: Sequence[int] = ()  # Of its dimensions in memory; row-major if it is empty.

    def words(self) -> list[str | int]:
        order = self.order or range(len(self.shape))
        return [self.dtype, self.high, len(self.shape), *self.shape, len(order), *order]

    def channels_last(self) -> "Input":
        return replace(self, order=(0, 2, 3, 1))


@dataclass(frozen=True)
class Row:
    name: str
    op: str
    inputs: Sequence[Input]
    arguments: Sequence[int] = ()
    trains: bool = False  # It is timed with its backward.
    constants: int = 0  # So many of the first inputs get no gradient.
    either_order: bool = False  # PyTorch gets the better of its two memory formats.

    @property
    def is_random(self) -> bool:
        return self.op in ("randn", "multinomial")

    def line(self) -> str:
        words: list[str | int] = [self.op, int(self.trains), self.constants]
        words += [len(self.arguments), *self.arguments, len(self.inputs)]
        return " ".join(map(str, words + [word for x in self.inputs for word in x.words()]))


def f32(*shape: int) -> Input:
    return Input(shape)


def f64(*shape: int) -> Input:
    return Input(shape, "float64")


def indices(high: int, *shape: int) -> Input:
    return Input(shape, "int64", high)


def both(
    name: str, op: str, inputs: Sequence[Input], *arguments: int, constants: int = 0
) -> list[Row]:
    return [Row(name, op, inputs, arguments, trains, constants) for trains in (False, True)]


def in_both_orders(name: str, op: str, inputs: Sequence[Input], *arguments: int) -> list[Row]:
    turned = [inputs[0].channels_last(), *inputs[1:]]
    return both(name, op, inputs, *arguments) + both(
        f"{name}, channels-last", op, turned, *arguments
    )


def conv(
    name: str,
    x: Input,
    filters: int,
    kernel: int,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    padding: int | None = None,
    first: bool = False,
) -> list[Row]:
    spatial = len(x.shape) - 2
    weight = Input((filters, x.shape[1] // groups, *[kernel] * spatial), x.dtype)
    padding = dilation * (kernel - 1) // 2 if padding is None else padding
    inputs = [x, weight, Input([filters], x.dtype)]
    return both(
        f"conv {name}",
        f"conv{spatial}d",
        inputs,
        stride,
        padding,
        dilation,
        groups,
        constants=int(first),
    )


def transposed(
    name: str, x: Input, filters: int, kernel: int, stride: int, padding: int
) -> list[Row]:
    inputs = [x, f32(x.shape[1], filters, kernel, kernel), f32(filters)]
    return both(f"transposed conv {name}", "conv_transpose2d", inputs, stride, padding, 1, 1)


def convolutions() -> Iterator[Row]:
    yield from conv("ResNet stem", f32(4, 3, 224, 224), 64, 7, 2, first=True)
    yield from conv("3x3 on 56x56", f32(4, 64, 56, 56), 64, 3)
    yield from conv("3x3 on 28x28, channels-last", f32(4, 128, 28, 28).channels_last(), 128, 3)
    yield from conv("3x3 on 14x14, batch 1", f32(1, 256, 14, 14), 256, 3)
    yield from conv("3x3 on 7x7, batch 1", f32(1, 512, 7, 7), 512, 3)
    yield from conv("3x3 on 2x2, batch 1", f32(1, 512, 2, 2), 512, 3)
    yield from conv("3x3 strided", f32(4, 64, 56, 56), 128, 3, 2)
    yield from conv("1x1", f32(4, 256, 28, 28), 128, 1)
    yield from conv("1x1 on 7x7, channels-last", f32(8, 2048, 7, 7).channels_last(), 512, 1)
    yield from conv("1x1 strided", f32(4, 128, 28, 28), 256, 1, 2)
    yield from conv("1x1 on 1x1 (squeeze-excite)", f32(8, 480, 1, 1), 120, 1)
    yield from conv("depthwise 3x3", f32(4, 144, 56, 56), 144, 3, groups=144)
    yield from conv(
        "depthwise 3x3, channels-last", f32(4, 32, 112, 112).channels_last(), 32, 3, groups=32
    )
    yield from conv("depthwise 5x5 strided", f32(4, 120, 28, 28), 120, 5, 2, groups=120)
    yield from conv("depthwise 7x7, batch 1", f32(1, 384, 14, 14), 384, 7, groups=384)
    yield from conv("depthwise 11x11 (SSIM)", f32(2, 3, 128, 128), 3, 11, groups=3)
    yield from conv("depthwise, 2 filters each", f32(4, 32, 56, 56), 64, 3, groups=32)
    yield from conv("32 groups of 4 (ResNeXt)", f32(2, 128, 56, 56), 128, 3, groups=32)
    yield from conv("8 groups of 24 (RegNet)", f32(4, 192, 28, 28), 192, 3, groups=8)
    yield from conv("dilated by 2", f32(1, 128, 64, 64), 128, 3, dilation=2)
    yield from conv("dilated by 12 (DeepLab)", f32(1, 256, 33, 33), 128, 3, dilation=12)
    yield from conv("1 channel (LeNet)", f32(64, 1, 28, 28), 6, 5, first=True)
    yield from conv("1 to 1 channel, large image", f32(1, 1, 1024, 1024), 1, 3)
    yield from conv("3 to 16 channels, large image", f32(1, 3, 512, 512), 16, 3)
    yield from conv("32 to 3 channels", f32(1, 32, 256, 256), 3, 3)
    yield from conv("patches (ViT)", f32(2, 3, 224, 224), 384, 16, 16, padding=0, first=True)
    yield from conv("8x8 strided (DQN)", f32(32, 4, 84, 84), 32, 8, 4, padding=0, first=True)
    yield from conv("float64", f64(2, 32, 32, 32), 32, 3)
    yield from conv("1-D (Whisper)", f32(1, 80, 3000), 384, 3)
    yield from conv("1-D dilated (WaveNet)", f32(2, 64, 4000), 64, 2, dilation=128, padding=0)
    yield from conv("1-D strided (wav2vec)", f32(1, 1, 48000), 512, 10, 5, padding=0, first=True)
    yield from conv("1-D depthwise, 31 taps", f32(4, 256, 400), 256, 31, groups=256)
    yield from conv("1-D, 251 taps (SincNet)", f32(4, 1, 3200), 80, 251, first=True)
    yield from conv("1-D, one filter of 1,025 taps", f32(2, 1, 16000), 1, 1025)
    yield from conv("3-D", f32(1, 32, 8, 28, 28), 32, 3)
    yield from transposed("4x4 (DCGAN)", f32(8, 256, 8, 8), 128, 4, 2, 1)
    yield from transposed("2x2 (U-Net)", f32(1, 128, 64, 64), 64, 2, 2, 0)
    yield from transposed("to 3 channels", f32(8, 64, 32, 32), 3, 4, 2, 1)
    yield from transposed("from 1x1", f32(32, 100, 1, 1), 256, 4, 1, 0)


def pools_and_norms() -> Iterator[Row]:
    maps, small = f32(8, 64, 56, 56), f32(8, 512, 7, 7)
    affine = [f32(64), f32(64)]
    yield from in_both_orders("max pool 3x3", "max_pool2d", [maps], 3, 2, 1)
    yield from in_both_orders(
        "max pool of 3 channels", "max_pool2d", [f32(4, 3, 224, 224)], 2, 2, 0
    )
    yield from both("max pool of 1 channel", "max_pool2d", [f32(1, 1, 512, 512)], 3, 1, 1)
    yield from both("max pool 1-D", "max_pool1d", [f32(16, 128, 1000)], 4, 4, 0)
    yield from in_both_orders("average pool 2x2", "avg_pool2d", [maps], 2, 2, 0)
    yield from both("average pool 3x3, batch 1", "avg_pool2d", [f32(1, 192, 35, 35)], 3, 1, 1)
    yield from both("average pool of 3 channels", "avg_pool2d", [f32(4, 3, 224, 224)], 2, 2, 0)
    yield from in_both_orders("global average pool", "adaptive_avg_pool2d", [small], 1)
    yield from both("adaptive pool to 6x6", "adaptive_avg_pool2d", [f32(8, 256, 13, 13)], 6)
    yield from in_both_orders("batch norm", "batch_norm", [maps, *affine])
    yield from in_both_orders("batch norm on 7x7", "batch_norm", [small, f32(512), f32(512)])
    yield from both("batch norm 1-D", "batch_norm", [f32(1024, 256), f32(256), f32(256)])
    yield from in_both_orders("frozen batch norm", "frozen_batch_norm", [maps, *affine])
    yield from in_both_orders("group norm", "group_norm", [maps, *affine], 32)
    yield from both("group norm on 7x7", "group_norm", [small, f32(512), f32(512)], 32)
    yield from in_both_orders("instance norm", "instance_norm", [maps, *affine])
    pixels = f32(8, 56, 56, 96)
    yield from both("layer norm (ConvNeXt)", "layer_norm", [pixels, f32(96), f32(96)])
    across = replace(pixels, order=(0, 3, 1, 2))
    yield from both("layer norm, channels-first", "layer_norm", [across, f32(96), f32(96)])
    yield from both("RMS norm", "rms_norm", [f32(512, 2048), f32(2048)])
    yield from both("RMS norm, channels-first", "rms_norm", [across, f32(96)])
    image, weight = f32(8, 16, 56, 56), f32(64, 16, 1, 1)
    yield from both("conv, max pool", "conv+max_pool2d", [image, weight], 2, 2, 0)
    yield from both("conv, average pool", "conv+avg_pool2d", [image, weight], 2, 2, 0)
    yield from both("conv, batch norm", "conv+batch_norm", [image, *affine, weight])
    yield from both("conv, group norm", "conv+group_norm", [image, *affine, weight], 8)
    yield from both("conv, instance norm", "conv+instance_norm", [image, *affine, weight])
    whole = [f32(64, 56, 56), f32(64, 56, 56)]
    yield from both("conv, layer norm", "conv+layer_norm", [image, *whole, weight])


def classes_and_sizes() -> Iterator[Row]:
    scores = f32(2, 21, 128, 128)
    yield from both("softmax of 2", "softmax", [f32(100000, 2)], 1)
    yield from both("softmax of 10", "softmax", [f32(50000, 10)], 1)
    yield from both("softmax of 49 (Swin)", "softmax", [f32(64, 3, 49, 49)], 3)
    yield from in_both_orders("softmax over channels", "softmax", [scores], 1)
    yield from both("log softmax over rows", "log_softmax", [f32(1024, 512)], 0)
    yield Row("argmax of 10", "argmax", [f32(50000, 10)], [1])
    yield Row("argmax over channels", "argmax", [scores], [1])
    yield Row("argmax of a vocabulary", "argmax", [f32(16, 50257)], [1])
    yield from both("max of 1,024 points (PointNet)", "max_along", [f32(8, 256, 1024)], 2)
    yield from both("cross entropy of 2", "cross_entropy", [f32(100000, 2), indices(2, 100000)])
    yield from both("cross entropy of 10", "cross_entropy", [f32(50000, 10), indices(10, 50000)])
    yield from in_both_orders(
        "cross entropy over channels", "cross_entropy", [scores, indices(21, 2, 128, 128)]
    )
    maps, photo = f32(4, 64, 32, 32), f32(1, 3, 480, 640)
    yield from in_both_orders("nearest, doubled", "interpolate", [maps], 64, 64, 0, 0)
    yield from in_both_orders("bilinear, doubled", "interpolate", [maps], 64, 64, 1, 0)
    yield from both("bilinear, by 8 (DeepLab)", "interpolate", [f32(1, 21, 33, 33)], 264, 264, 1, 0)
    yield from in_both_orders("bilinear photo", "interpolate", [photo], 224, 224, 1, 0)
    yield from both("bicubic, doubled", "interpolate", [f32(1, 3, 256, 256)], 512, 512, 2, 0)
    yield Row("bicubic photo, antialiased", "interpolate", [photo], [235, 313, 2, 1])
    yield from both("reflect padding", "pad_reflect", [f32(1, 64, 128, 128)], 1, 1, 1, 1)
    yield from both("pixel shuffle", "pixel_shuffle", [f32(1, 256, 64, 64)], 2)
    yield from both("cat, channels-last", "cat", [maps.channels_last()] * 2, 1)


def arithmetic() -> Iterator[Row]:
    for op in ["exp", "log", "tanh", "sin", "sigmoid", "gelu", "pow"]:
        yield from both(f"float64 {op}", op, [f64(512, 512)])
    for op in ["atan", "pow", "relu6", "hardswish", "mish", "leaky_relu"]:
        yield from both(op, op, [f32(1024, 512)])
    yield from both("float64 softmax", "softmax", [f64(512, 512)], 1)
    yield from both("float64 product", "matmul", [f64(512, 512), f64(512, 512)])
    yield from both("float64 thin product", "matmul", [f64(10000, 20), f64(20, 20)])
    yield from both("float64 matrix by vector", "matmul", [f64(1000, 1000), f64(1000)])
    yield from both("3x3 products", "matmul", [f32(50000, 3, 3), f32(50000, 3, 3)])
    yield from both("float64 4x4 products", "matmul", [f64(20000, 4, 4), f64(20000, 4, 4)])
    yield from both("3x3 by vectors", "matmul", [f32(50000, 3, 3), f32(50000, 3, 1)])
    points = f32(200000, 3)
    yield from both("points by a rotation", "matmul", [points, f32(3, 3)])
    yield from both("points plus a point", "add", [points, f32(3)])
    yield from both("points times masses", "mul", [points, f32(200000, 1)])
    yield from both("all pairs of points", "add", [f32(500, 1, 3), f32(1, 500, 3)])
    yield from both("sum of coordinates", "sum", [points], 1)
    yield from both("sum of points", "sum", [points], 0)
    yield from both("lengths of points", "norm", [points], 1)
    yield from both("directions of points", "normalize", [points], 1)
    yield from both("cross products", "cross", [points, points])
    yield from both("cumsum along rays", "cumsum", [f32(4096, 128)], 1)


def picking() -> Iterator[Row]:
    table = f32(20000, 64)
    yield from both("gather along rows", "gather", [f32(1024, 1024), indices(1024, 1024, 256)], 1)
    yield from both("gather down columns", "gather", [table, indices(20000, 4096, 64)], 0)
    yield from both("gather one action", "gather", [f32(50000, 6), indices(6, 50000, 1)], 1)
    yield from both("index_select rows", "index_select", [table, indices(20000, 20000)], 0)
    yield from both(
        "index_select points", "index_select", [f32(50000, 3), indices(50000, 200000)], 0
    )
    yield from both("index_select columns", "index_select", [f32(512, 1024), indices(1024, 512)], 1)
    yield from both("index_add rows", "index_add", [table, indices(20000, 20000), table], 0)
    yield from both("x[rows]", "take_at", [table, indices(20000, 20000)])
    yield from both("x[mask]", "take_at", [f32(512, 512), Input((512, 512), "bool", 2)])
    yield from both("top 50 of a vocabulary", "topk", [f32(8, 50257)], 50, 1)
    yield from both("top 2 of 8 experts", "topk", [f32(20000, 8)], 2, 1)
    yield from both("top 20 neighbours", "topk", [f32(1024, 1024)], 20, 1)
    yield from both("sort", "sort", [f32(64, 2048)], 1)
    yield Row("multinomial of a vocabulary", "multinomial", [f32(8, 50257)], [1, 0])
    yield Row("multinomial of 6 actions", "multinomial", [f32(4096, 6)], [1, 0])
    yield Row("multinomial with replacement", "multinomial", [f32(64, 1000)], [256, 1])
    yield Row("normal draws", "randn", [f32(1024, 1024)])
    yield Row("float64 normal draws", "randn", [f64(512, 512)])
    photos = Input((8, 224, 224, 3), "uint8", 256)
    yield Row("images from bytes", "from_bytes", [photos])
    yield Row("images from bytes, standardised", "standardize_bytes", [photos, f32(3), f32(3)])
    yield from both("100 slices", "slices", [f32(16, 100, 64)])
    yield from both("1,000 slices", "slices", [f32(16, 1000, 64)])


def models() -> Iterator[Row]:
    yield Row("ResNet-18, batch 1", "resnet18", [f32(1, 3, 224, 224)], either_order=True)
    images = [f32(8, 3, 224, 224)]
    yield Row("ResNet-18, batch 8", "resnet18", images, trains=True, constants=1, either_order=True)
    yield from both("LSTM, 280 steps of 32", "lstm", [f32(32, 280, 64)], 64, 128, 1, constants=1)
    yield from both("LSTM, 280 steps of 1", "lstm", [f32(1, 280, 64)], 64, 128, 1, constants=1)
    yield from both("LSTM, 2 wide layers", "lstm", [f32(20, 35, 400)], 400, 400, 2)
    yield from both("GRU, 280 steps of 32", "gru", [f32(32, 280, 64)], 64, 128, 1, constants=1)


ROWS = [
    *convolutions(),
    *pools_and_norms(),
    *classes_and_sizes(),
    *arithmetic(),
    *picking(),
    *models(),
]
