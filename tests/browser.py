"""Headless Chromium, driven through its debugging pipe."""

import base64
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress

from conftest import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = """--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run
--disable-background-networking --disable-component-update --disable-sync --no-proxy-server
--disable-dev-shm-usage --hide-scrollbars""".split()  # noqa: SIM905
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


class Browser:
    """One tab. `requests` lists what its page has asked for, and `errors` what it has thrown."""

    def __init__(self):
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        (commands, self._commands), (self._replies, replies) = os.pipe(), os.pipe()
        # Chromium reads descriptor 3 and writes 4, which bash can give it.
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD, 10) for end in (commands, replies)]
        command = ["bash", "-c", f'exec "$@" 3<&{ends[0]} 4>&{ends[1]}', "bash", CHROMIUM, *FLAGS]
        command += [LOOPBACK_ONLY, f"--user-data-dir={self._profile.name}"]
        command += ["--no-sandbox"] if os.getuid() == 0 else []
        self._process = subprocess.Popen(
            command, pass_fds=ends, stderr=subprocess.DEVNULL, start_new_session=True
        )
        for end in [commands, replies, *ends]:
            os.close(end)
        self._unread, self._sent, self._tab = b"", 0, {}
        self.requests, self.errors = [], []

    def __enter__(self):
        target = self.call("Target.createTarget", url="about:blank")
        self._tab = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Network.enable")
        self.call("Runtime.enable")
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._commands)
        os.close(self._replies)
        self._profile.cleanup()

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], 60)[0], "Chromium does not answer"
            chunk = os.read(self._replies, 1 << 16)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **params):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": params} | self._tab
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._sent:
            if reply.get("method") == "Network.requestWillBeSent":
                self.requests.append(reply["params"]["request"]["url"])
            elif reply.get("method") == "Runtime.exceptionThrown":
                self.errors.append(reply["params"])
        assert "result" in reply, reply
        return reply["result"]

    def open(self, url, width=1000):
        size = {"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.requests, self.errors = [], []
        self.call("Page.navigate", url=url)
        wait_for(lambda: self.run("document.readyState == 'complete' && location.href") == url)

    def run(self, script):
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def text(self, selector):
        return self.run(f"document.querySelector('{selector}').innerText")

    def fill(self, selector, text):
        self.run(f"document.querySelector('{selector}').select()")
        self.call("Input.insertText", text=text)

    def click(self, selector):
        self.run(f"document.querySelector('{selector}').click()")

    def screenshot(self, path):
        shot = self.call("Page.captureScreenshot", captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(shot["data"]))
