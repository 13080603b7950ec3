"""Servers on a free loopback port: a real process, or a thread around a model that a test controls."""

import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import anthropic
import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from gemlet.server import Settings, create_app
from gemlet.server.listener import Server, bind, url_of

KEY = "first-key"


class Served:
    def __init__(self, url, process=None, log=None):
        self.url, self.process, self.log = url, process, log
        self.http = httpx2.Client(base_url=url, headers={"x-api-key": KEY}, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, _strict_response_validation=True)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        samples = [s for f in text_string_to_metric_families(self.http.get("/metrics").text) for s in f.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_until_idle(self):
        wait_for(lambda: not self.metric("gemlet_requests_running") + self.metric("gemlet_requests_waiting"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


@contextmanager
def in_process(model, *options):
    command = [sys.executable, "-m", "gemlet", "serve", "-m", model, "--port", 0, "--api-key", KEY, *options]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(map(str, command), stdout=file, stderr=file) as child:
        log = Path(file.name).read_text
        try:
            wait_for(lambda: child.poll() is not None or re.search(r" at http\S+\n", log()))
            assert child.poll() is None, log()
            yield Served(re.search(r" at (http\S+)", log())[1], child, log)
        finally:
            child.terminate()


def in_thread(model, **settings):
    return app_in_thread(create_app(model, Settings(**settings)))


@contextmanager
def app_in_thread(app):
    server = Server(app)
    with bind("127.0.0.1", 0, loopback_only=True) as listener:
        served = Served(url_of(listener))
        served.service = app.state.service
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield served
        finally:
            server.should_exit = True
            thread.join()
