"""A running `gpu-experiment ui`, and calls to it as its page makes them."""

import json
from urllib.parse import parse_qs, urlsplit

import httpx2


class Ui:
    def __init__(self, user, *options):
        self.process = user.start("ui", "--port", "0", "--json", *(options or ["--no-open"]))
        self.url = json.loads(self.process.stdout.readline())["url"]
        parts = urlsplit(self.url)
        self.origin, (self.token,) = f"http://{parts.netloc}", parse_qs(parts.query)["token"]

    def client(self, **options):
        return httpx2.Client(base_url=self.origin, trust_env=False, verify=False, timeout=30, **options)

    def post(self, name, headers=(), **arguments):
        with self.client(headers={"Authorization": f"Bearer {self.token}", **dict(headers)}) as client:
            return client.post(f"/api/{name}", json=arguments)

    def call(self, name, **arguments):
        return self.post(name, **arguments).json()
