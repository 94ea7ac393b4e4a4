# NVIDIA's Triton image with tritonbatch. Build it from the root of a clone:
#   docker build -f configs/deploy/Dockerfile -t triton-with-batching .
ARG RELEASE=24.10

# The wheel is built in the same image, so it fits its Python, its glibc and its nvcc.
FROM nvcr.io/nvidia/tritonserver:${RELEASE}-py3 AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential python3-dev
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM nvcr.io/nvidia/tritonserver:${RELEASE}-py3
COPY --from=build /wheels /wheels
# Add your model's packages here. From release 24.11 on, NumPy 2 works too.
# This torch is built for CUDA 12, as the image is.
ARG TORCH=2.5.1
RUN pip install --no-cache-dir "$(ls /wheels/*.whl)[decode]" "numpy<2" "torch==${TORCH}"
CMD ["tritonserver", "--model-repository=/models"]
