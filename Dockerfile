# gemlet for the CPU. docs/guide/deploying.md shows how to run it, and says what of it has been tested.

FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/gemlet && /opt/gemlet/bin/pip install --no-cache-dir /source

FROM python:3.11-slim-bookworm
RUN useradd --uid 1000 --create-home gemlet && install -d -o gemlet -g gemlet -m 700 /data
COPY --from=build /opt/gemlet /opt/gemlet
ENV PATH=/opt/gemlet/bin:$PATH
ENV GEMLET_HOME=/data
USER 1000:1000
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["gemlet"]
# Beyond loopback, the server refuses to start unless GEMLET_API_KEY holds a key.
CMD ["serve", "--host", "0.0.0.0"]
