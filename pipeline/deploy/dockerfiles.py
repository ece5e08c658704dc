"""The Dockerfile of a bundle, and of a model for Triton."""

from pipeline.runtime.format.manifest import TargetInfo

_PYTHON_IMAGE = "python:3.12-slim"
# The runtime needs Python 3.11 or later, so choose no image that is built on Ubuntu 22.04.
_TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:25.01-py3"
_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}


def for_run_script(target: TargetInfo, example_flags: str) -> str:
    """The image needs no CUDA toolkit, since Docker lends it the host's driver."""
    driver = "ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility\n" if target.kind == "cuda" else ""
    return f"""\
# docker build --platform {_PLATFORMS[target.machine]} -t model .
# docker run --rm{_gpus(target)} --user "$(id -u)" -v "$PWD:/data" model {example_flags}
ARG BASE={_PYTHON_IMAGE}
FROM $BASE
{driver}COPY requirements.txt /model/
RUN pip install --no-cache-dir -r /model/requirements.txt
COPY licenses /model/licenses
COPY lib /model/lib
COPY pipeline /model/pipeline
COPY run.py model.tvmp /model/
WORKDIR /data
ENTRYPOINT ["python", "/model/run.py"]
"""


def for_triton(target: TargetInfo, name: str) -> str:
    return f"""\
# docker build --platform {_PLATFORMS[target.machine]} -t model .
# docker run --rm{_gpus(target)} --shm-size 1g -p 127.0.0.1:8000:8000 -p 127.0.0.1:8001:8001 model
ARG BASE={_TRITON_IMAGE}
FROM $BASE
COPY requirements.txt /models/{name}/
RUN python3 -m pip install --no-cache-dir --break-system-packages -r /models/{name}/requirements.txt
COPY config.pbtxt /models/{name}/
COPY 1 /models/{name}/1
EXPOSE 8000 8001
CMD ["tritonserver", "--model-repository=/models"]
"""


def _gpus(target: TargetInfo) -> str:
    return " --gpus all" if target.kind == "cuda" else ""
