"""Downloads one file and checks its digest. The client uses this too, for a host that has no internet."""

from __future__ import annotations

import base64
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

TIMEOUT_S = 60


def download(
    url: str,
    path: Path,
    digest: str,
    is_stopped: Callable[[], bool],
    login: str | None = None,
    timeout_s: float = TIMEOUT_S,
    least_bytes_per_s: float = 0,
) -> str | None:
    """Return why it failed, if it did. The file appears only when it is whole. `login` is USER:PASSWORD."""
    import http.client
    import urllib.request
    from urllib.parse import unquote, urlsplit

    parts = urlsplit(url)
    request = urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
    request.add_header("User-Agent", "gpu-experiment")
    if login:
        pair = unquote(login if ":" in login else f"{login}:").encode()
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    part, found, began = path.with_name(f"{os.urandom(4).hex()}.part"), hashlib.sha256(), time.monotonic()
    try:
        with part.open("wb") as file:
            try:
                response = urllib.request.urlopen(request, timeout=timeout_s)
                while chunk := response.read1(2**20):
                    if is_stopped() or file.tell() < least_bytes_per_s * (time.monotonic() - began - timeout_s):
                        return "it is too slow"
                    found.update(chunk)
                    file.write(chunk)
            except (OSError, http.client.HTTPException) as error:
                return str(getattr(error, "reason", error))
        if digest and found.hexdigest() != digest:
            return "it does not have the SHA-256 that its index lists"
        os.replace(part, path)
        return None
    finally:
        part.unlink(missing_ok=True)
