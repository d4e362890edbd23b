"""Headless Chromium on local files, driven over its debugging pipe with real mouse and keyboard events."""

import base64
import json
import os
import select
import subprocess
from itertools import count

_FLAGS = [
    *("--headless", "--remote-debugging-pipe", "--no-first-run", "--hide-scrollbars", "--log-level=3"),
    *("--disable-gpu", "--disable-smooth-scrolling", "--disable-dev-shm-usage"),
    # A page's requests are recorded, but none of them, and none of Chromium's own, can leave the machine.
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-quic"),
    *("--disable-background-networking", "--disable-sync", "--disable-component-update"),
]
_PATIENCE_SECONDS = 120
_KEY_CODES = {"Tab": 9, "Enter": 13, "End": 35, "ArrowDown": 40}


class Browser:
    """What the tests do with any browser. A subclass provides `open`, `value`, `_click_at`, `type` and `press`."""

    def texts(self, selector):
        """Return the text of the elements that a reader can see."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{nodes}.filter(node => node.checkVisibility()).map(node => node.textContent)")

    def boxes(self, selector):
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.value(f"{nodes}.map(node => node.getBoundingClientRect().toJSON())")

    def click(self, selector):
        self.value(f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'center'}})")
        box = self.boxes(selector)[0]
        self._click_at(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        self.settle()

    def settle(self):
        self.value("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    def focused(self):
        return self.value("document.activeElement.id || document.activeElement.textContent")

    def scrolls_sideways(self):
        return self.value("document.documentElement.scrollWidth > document.documentElement.clientWidth")


class Chromium(Browser):
    def __init__(self, program, profile):
        flags = [*_FLAGS, f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        # Chromium listens on descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", program, *flags, "about:blank"]
        alone = os.environ | dict.fromkeys(("DBUS_SESSION_BUS_ADDRESS", "DBUS_SYSTEM_BUS_ADDRESS"), "disabled:")
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=alone)
        self._numbers, self._unread, self._session, self.events = count(1), b"", {}, []
        page = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **page)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != number:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)[0], "Chromium does not answer"
            assert (more := self._process.stdout.read(1 << 20)), "Chromium has exited"
            self._unread += more
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def open(self, path, fragment="", width=1280, height=900, theme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": theme}])
        self._load("about:blank")  # or the same file with another fragment would not load again
        self._load(path.as_uri() + fragment)

    def _load(self, url):
        self.events.clear()
        self.call("Page.navigate", url=url)
        while not self.seen("Page.loadEventFired"):
            self._receive()

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def value(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def _click_at(self, x, y):
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, x=x, y=y)

    def type(self, selector, text):
        """In place of what the box holds."""
        self.click(selector)
        self.value("document.activeElement.select()")
        self.call("Input.insertText", text=text)

    def press(self, key, *, ctrl=False, shift=False):
        """Gives whether the page cancelled the key."""
        self.value("addEventListener('keydown', event => { window.lastKey = event }, {once: true})")
        event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES.get(key) or ord(key.upper())}
        event |= {"modifiers": 2 * ctrl + 8 * shift}
        self.call("Input.dispatchKeyEvent", type="keyDown", **event, text="\r" if key == "Enter" else "")
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)
        self.settle()
        return self.value("lastKey.defaultPrevented")

    def requests(self):
        return [event["request"]["url"] for event in self.seen("Network.requestWillBeSent")]

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def close(self):
        self._process.stdin.close()
        try:
            self._process.wait(10)
        finally:
            self._process.kill()
            self._process.stdout.close()
