"""Headless Firefox on local files, driven over Marionette, its built-in WebDriver protocol."""

import base64
import json
import os
import socket
import subprocess
import time

from tests.ui.browser import Browser

_PREFERENCES = {
    "marionette.port": 0,  # Firefox picks a free port, and writes it into the profile
    # Neither a page nor Firefox itself can look up a host.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}
_PATIENCE_SECONDS = 120
_KEYS = {"Tab": "\ue004", "Enter": "\ue006"}


class Firefox(Browser):
    def __init__(self, program, profile):
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in _PREFERENCES.items())
        (profile / "user.js").write_text("\n".join(lines))
        self._process = subprocess.Popen(
            [program, "--headless", "--marionette", "--no-remote", "--profile", profile],
            stdout=subprocess.DEVNULL,
            env=os.environ | {"HOME": str(profile), "DBUS_SESSION_BUS_ADDRESS": "disabled:"},
        )
        try:
            self._connect(profile / "MarionetteActivePort")
        except BaseException:
            self._process.kill()
            raise

    def _connect(self, port_file):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (port_file.exists() and port_file.read_text()):
            assert self._process.poll() is None and time.monotonic() < deadline, "Firefox did not start"
            time.sleep(0.1)
        with socket.create_connection(("127.0.0.1", int(port_file.read_text())), _PATIENCE_SECONDS) as connection:
            self._stream = connection.makefile("rwb")
        self._receive()  # its greeting
        self.call("WebDriver:NewSession")

    def call(self, method, **params):
        message = json.dumps([0, 1, method, params]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result

    def _receive(self):
        """A message is its length in bytes, a colon, and JSON."""
        length = b""
        while (character := self._stream.read(1)) != b":":
            assert character, "Firefox has exited"
            length += character
        return json.loads(self._stream.read(int(length)))

    def open(self, path, fragment="", width=1280, height=900):
        """Firefox makes no window narrower than 500 pixels."""
        self.call("WebDriver:SetWindowRect", width=width, height=height)
        for url in ("about:blank", path.as_uri() + fragment):
            self.call("WebDriver:Navigate", url=url)

    def value(self, expression):
        return self.call("WebDriver:ExecuteScript", script=f"return {expression}", args=[])["value"]

    def _perform(self, kind, actions):
        self.call("WebDriver:PerformActions", actions=[{"type": kind, "id": kind, "actions": actions}])
        self.settle()

    def _click_at(self, x, y):
        move = {"type": "pointerMove", "x": round(x), "y": round(y)}
        self._perform("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    def _press_keys(self, keys):
        self._perform("key", [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")])

    def type(self, selector, text):
        self.click(selector)
        self.value("document.activeElement.select()")
        self._press_keys(text)

    def press(self, key):
        self._press_keys([_KEYS[key]])

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("WebDriver:TakeScreenshot", full=False)["value"]))

    def close(self):
        try:
            self.call("Marionette:Quit")
            self._process.wait(20)
        finally:
            self._process.kill()
            self._stream.close()
