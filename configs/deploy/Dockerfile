# NVIDIA's Triton image with tritonbatch. Build it from the root of a clone:
#   docker build -f configs/deploy/Dockerfile -t triton-with-batching .
ARG RELEASE=26.07

# The wheel is built in the same image, so it fits its Python, its glibc and its nvcc.
FROM nvcr.io/nvidia/tritonserver:${RELEASE}-py3 AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential python3-dev
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM nvcr.io/nvidia/tritonserver:${RELEASE}-py3
COPY --from=build /wheels /wheels
COPY configs/deploy/requirements.txt /wheels/
RUN pip install --no-cache-dir "$(ls /wheels/*.whl)[decode,generate,openai]" -r /wheels/requirements.txt
CMD ["tritonserver", "--model-repository=/models"]
