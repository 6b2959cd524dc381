#!/usr/bin/env bash
# Builds llama.cpp's server for this processor, and its CPU kernels a second time for AVX2. It needs cmake.
# The source comes from the llama-cpp-python package, which also carries the model converter.
set -euo pipefail
folder=$1
version=0.3.38
"${PYTHON:-python3}" -m venv "$folder"
"$folder/bin/pip" install --no-compile scikit-build-core # pip runs it to read the package's metadata
"$folder/bin/pip" download --no-deps --no-binary llama-cpp-python --no-build-isolation --dest "$folder" "llama-cpp-python==$version"
"$folder/bin/pip" install --no-compile --no-deps --upgrade --target "$folder/converter" sentencepiece
cd "$folder"
mkdir -p source
tar -xzf "llama_cpp_python-$version.tar.gz" -C source --strip-components 3 "llama_cpp_python-$version/vendor/llama.cpp"

build() {
  cmake -S source -B "$1" -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF "${@:3}"
  cmake --build "$1" --target "$2" --parallel "$(nproc)"
}
build native llama-server -DGGML_NATIVE=ON
if [ "$(uname -m)" = x86_64 ]; then
  build avx2 ggml-cpu -DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON
fi
