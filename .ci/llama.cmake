# The Python bindings never load this library, which is half of llama.cpp's build.
set(LLAMA_BUILD_COMMON OFF)
