# For building llama-cpp-python without llama.cpp's `common` library and its HTTP client, which it never loads.
# It forces this option on, so no -D can turn it off. Included in llama.cpp's own project, this variable hides the option.
set(LLAMA_BUILD_COMMON OFF)
