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
from itertools import product

from conftest import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = """--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run
--disable-background-networking --disable-component-update --disable-sync --no-proxy-server
--disable-dev-shm-usage --hide-scrollbars""".split()  # noqa: SIM905
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
KEYS = {"Backspace": 8, "Tab": 9, "Enter": 13, "Escape": 27, "ArrowRight": 39}


class Browser:
    """One tab. `requests` lists what its page has asked for, and `errors` what it has thrown
    or its Content-Security-Policy has stopped."""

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
        self.call("Log.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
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
            elif reply.get("method") == "Log.entryAdded":
                entry = reply["params"]["entry"]
                self.errors += [entry] if "Content Security Policy" in entry["text"] else []
        assert "result" in reply, reply
        return reply["result"]

    def open(self, url, width=1280, height=800):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        # Until the new page has loaded, the last one may answer for the same address.
        self.run("window.isLeft = true")
        self.requests, self.errors = [], []
        self.call("Page.navigate", url=url)
        loaded = "!window.isLeft && document.readyState == 'complete' && location.href"
        wait_for(lambda: self.run(loaded) == url)

    def run(self, script):
        options = {"returnByValue": True, "awaitPromise": True}
        result = self.call("Runtime.evaluate", expression=script, **options)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def each(self, selector, expression="it.textContent"):
        """The value of `expression` for every element `it` that `selector` matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"{found}.map((it) => {expression})")

    def of(self, selector, expression):
        """The same for the first, once there is one."""
        found = f"[document.querySelector({json.dumps(selector)})].filter(Boolean)"
        return wait_for(lambda: self.run(f"{found}.map((it) => {expression})"))[0]

    def text(self, selector):
        return self.of(selector, "it.innerText")

    def shows(self, selector):
        return any(self.each(selector, "it.checkVisibility()"))

    def fill(self, selector, text):
        self.of(selector, "(it.focus(), it.select())")
        self.call("Input.insertText", text=text) if text else self.press("Backspace")

    def choose(self, selector, value):
        events = "['input', 'change'].map((name) => new Event(name, {bubbles: true}))"
        change = f"(it.value = {json.dumps(value)}, {events}.map((e) => it.dispatchEvent(e)))"
        self.of(selector, change)

    def attach(self, selector, path):
        found = self.call("Runtime.evaluate", expression=f"document.querySelector('{selector}')")
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=found["result"]["objectId"])

    def click(self, selector, times=1):
        """With the mouse, so the element must be one that a user can reach."""
        place = "(it.scrollIntoView({block: 'nearest'}), it.getBoundingClientRect().toJSON())"
        box = self.of(selector, place)
        assert box["width"], f"{selector} is hidden"
        where = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for count, kind in product(range(1, times + 1), ["mousePressed", "mouseReleased"]):
            self.call(
                "Input.dispatchMouseEvent", type=kind, button="left", clickCount=count, **where
            )

    def press(self, key, modifiers=0):
        """`modifiers` is 2 for Ctrl, and 8 for Shift."""
        event = {"key": key, "windowsVirtualKeyCode": KEYS[key], "modifiers": modifiers}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def screenshot(self, path):
        shot = self.call("Page.captureScreenshot", captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(shot["data"]))
