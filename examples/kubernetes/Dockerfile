# After `make wheel`: docker build -f examples/kubernetes/Dockerfile -t farspan dist
# This has not run. The image's Python must be the one that the wheel was built with.
FROM python:3.11-slim
COPY *.whl /tmp/
RUN pip install --no-cache-dir /tmp/*.whl
ENTRYPOINT ["farspan"]
