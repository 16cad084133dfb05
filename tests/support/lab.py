"""JupyterLab on this machine's loopback, driven through Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

PATIENCE = 110  # seconds: less than Selenium waits for its driver
# Neither program may look for news, updates or extensions.
SERVER_FLAGS = """
    --no-browser --allow-root --expose-app-in-browser --ip=127.0.0.1 --LabApp.news_url=None
    --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate --LabApp.extension_manager=readonly
"""
BROWSER_FLAGS = """
    --headless --disable-gpu --disable-quic --disable-dev-shm-usage --no-first-run
    --disable-background-networking --disable-component-update --disable-sync
"""
KERNEL_STATUS = "return jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status"


class Lab:
    def __init__(self, browser, url, token):
        self.browser, self._url, self._token = browser, url, token

    def resize(self, width):
        """The window is tall, for JupyterLab draws only the cells in view."""
        self.browser.set_window_size(width, 4600)
        time.sleep(1)  # for the layout to follow

    def set_theme(self, name):
        theme = f"JupyterLab {name}"
        self.command("apputils:change-theme", theme=theme)
        self.until(
            lambda: self.find(f'body[data-jp-theme-name="{theme}"]') and not self.find("#jupyterlab-splash")
        )

    def open(self, name):
        self.resize(1300)
        self.browser.get(f"{self._url}doc/tree/{name}?token={self._token}&reset")
        self.wait_for(".jp-Notebook .jp-Cell")
        if self.find("#jp-left-stack:not(.lm-mod-hidden)"):
            self.command("application:toggle-left-area")

    def command(self, name, **arguments):
        script = "jupyterapp.commands.execute(arguments[0], arguments[1]).finally(() => arguments[2]())"
        self.browser.execute_async_script(script, name, arguments)

    def run_all(self):
        # The toolbar says "idle" before there is a kernel, and a run would then open a dialog.
        self.until(lambda: self.browser.execute_script(KERNEL_STATUS) == "idle")
        self.command("notebook:run-all-cells")

    def find(self, selector):
        return [each for each in self.browser.find_elements(By.CSS_SELECTOR, selector) if each.is_displayed()]

    def until(self, condition):
        wait = WebDriverWait(self.browser, PATIENCE, ignored_exceptions=[StaleElementReferenceException])
        return wait.until(lambda _: condition())

    def wait_for(self, selector):
        return self.until(lambda: self.find(selector))

    def outputs(self):
        return "\n".join(each.text for each in self.find(".jp-OutputArea-output"))


@contextmanager
def running_lab(folder):
    """Its settings, and its record of trusted notebooks, all lie under `folder`."""
    token, private = secrets.token_hex(), folder / ".jupyter"
    names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    log = (folder / "server.log").open("w")
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *SERVER_FLAGS.split()],
        cwd=folder,
        env=os.environ | dict.fromkeys(names, str(private)) | {"JUPYTER_TOKEN": token},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
    )
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Chromium refuses to start as root with its sandbox.
    for flag in BROWSER_FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    try:
        with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
            browser.set_script_timeout(PATIENCE)
            (record,) = WebDriverWait(browser, PATIENCE).until(lambda _: [*private.glob("jpserver-*.json")])
            time.sleep(1)  # The file is made just before it is written.
            yield Lab(browser, json.loads(record.read_text())["url"], token)
    finally:
        server.kill()  # A kernel ends when its parent has.
        server.wait()
        log.close()
