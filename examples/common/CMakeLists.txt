# The models and their parallel styles. The tests use them too, so they need only the library.
add_library(example_models STATIC models.cpp styles.cpp)
shardgrad_configure(example_models)
target_include_directories(example_models PUBLIC ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(example_models PUBLIC shardgrad::shardgrad)
