find_path(SHARDGRAD_PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(SHARDGRAD_PCRE2_LIBRARY pcre2-32 REQUIRED)
find_path(SHARDGRAD_UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(SHARDGRAD_UTF8PROC_LIBRARY utf8proc REQUIRED)

add_library(example_tokenizer STATIC
            added_tokens.cpp bpe.cpp pre_tokenizers.cpp regex.cpp text_stream.cpp tokenizer.cpp
            tokenizer_json.cpp unicode.cpp)
shardgrad_configure(example_tokenizer)
target_compile_features(example_tokenizer PUBLIC cxx_std_20)
# Of the library it takes only the error types, so it links with none of it.
target_include_directories(example_tokenizer PUBLIC
                           ${PROJECT_SOURCE_DIR}/examples ${PROJECT_SOURCE_DIR}/include)
target_include_directories(example_tokenizer SYSTEM PRIVATE ${SHARDGRAD_JSON_INCLUDE_DIR}
                           ${SHARDGRAD_PCRE2_INCLUDE_DIR} ${SHARDGRAD_UTF8PROC_INCLUDE_DIR})
target_link_libraries(example_tokenizer PRIVATE
                      ${SHARDGRAD_PCRE2_LIBRARY} ${SHARDGRAD_UTF8PROC_LIBRARY})
