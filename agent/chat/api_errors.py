"""Turns a failed request to the Messages API into its cause, the server's own words and the next step."""

import re
from collections.abc import Callable

import anthropic

from agent.chat.shortcuts import EXAMPLES
from agent.errors import HostError, LabError, UsageError

TRY_AGAIN = "run `gpu-experiment chat --continue 'try again'`"
NEW_CHAT = "Start a new chat, which still has MEMORY.md and the runs, or choose a --model with a larger context."
CHECK_URL = "Set ANTHROPIC_BASE_URL to a server that speaks the Anthropic Messages API, or unset it."
# An error inside a stream comes after the status 200, and has only its type.
_STATUSES = {"invalid_request_error": 400, "authentication_error": 401, "billing_error": 402, "permission_error": 403}
_STATUSES |= {"not_found_error": 404, "request_too_large": 413, "rate_limit_error": 429}
# These two have no status of their own, and mostly no code.
_UNPAID = re.compile(r"credit balance|API usage limits|spend_limit", re.IGNORECASE)
_TOO_LONG = re.compile(r"prompt is too long|context (window|size|length|limit)", re.IGNORECASE)

Mask = Callable[[str], str]


class Transient(HostError):
    """A failure that may pass. `wait_s` is how long the server asked to be left alone."""

    def __init__(self, kind: str, message: str, hint: str, wait_s: float = 0) -> None:
        super().__init__(kind, message, hint)
        self.wait_s = wait_s


def broken_reply(reason: str) -> Transient:
    return Transient("model", f"The model's reply was cut off: {reason}", f"Nothing is lost: {TRY_AGAIN}.")


def explain(error: Exception, model: str, has_begun: bool, mask: Mask) -> LabError:
    if isinstance(error, anthropic.APIStatusError):
        return _refused(error, model, _shown(str(error.api_message or error.body or "(nothing)"), mask))
    cause = error.__cause__ if isinstance(error, anthropic.APIConnectionError) else None
    said = _shown(str(cause or "") or str(error) or type(error).__name__, mask)
    if has_begun:
        return broken_reply(said)
    if isinstance(error, anthropic.APIConnectionError):
        hint = f"Check the network, ANTHROPIC_BASE_URL and HTTPS_PROXY, then {TRY_AGAIN}."
        return Transient("model", f"The API at {error.request.url.host} cannot be reached: {said}", hint)
    hint = "Check the values of ANTHROPIC_API_KEY, ANTHROPIC_BASE_URL and the proxy variables."
    return UsageError("model", f"No request could be made to the API: {said}", hint)


def _shown(text: str, mask: Mask) -> str:
    """Masked before it is cut, since half a secret is not recognised. A proxy's answer is often a web page."""
    if text.lstrip().startswith("<"):
        text = re.sub(r"(?is)<(script|style)\b.*?</\1>|<[^<>]*>", " ", text[:100_000])
    return " ".join(mask(text).split())[:400]


def _refused(error: anthropic.APIStatusError, model: str, said: str) -> LabError:
    status = _STATUSES.get(str(error.type), 500) if error.response.is_success else error.status_code
    url, words = error.request.url, f"{error.error_code} {said}"

    def message(cause: str) -> str:
        return f"{cause}. {url.host} said ({error.type if error.response.is_success else f'HTTP {status}'}): {said}"

    if status == 401:
        hint = f"Set ANTHROPIC_API_KEY, or else ANTHROPIC_AUTH_TOKEN, to a valid key. These need none: {EXAMPLES}."
        return UsageError("api_key", message("The API refused the key"), hint)
    if status == 402 or (status in (400, 403, 429) and _UNPAID.search(words)):
        hint = f"Add credit or raise the limit on the account's billing page, then {TRY_AGAIN}."
        return UsageError("billing", message("The account is out of credit, or at its spending limit"), hint)
    if status == 403:
        hint = f"Check that the key may use {model}, and that your region and any proxy allow this server."
        return UsageError("forbidden", message("Access to the API was denied"), hint)
    if status == 404 and "model" in said.lower() and not url.path.endswith("/v1/v1/messages"):
        hint = "Choose another with --model, or with `model` in gpu-experiment.toml."
        return UsageError("model", message(f"The API has no model {model!r} for this key"), hint)
    if status in (404, 405):
        doubled = re.search(r"(/v1(/messages)?)/v1/messages$", url.path)
        hint = f"Remove {doubled[1]} from the end of ANTHROPIC_BASE_URL." if doubled else CHECK_URL
        return UsageError("base_url", message(f"The server has no Messages API at {url.path}"), hint)
    if status == 413 or (status == 400 and _TOO_LONG.search(words)):
        return UsageError("too_long", message("The conversation is too long for the model"), NEW_CHAT)
    asked = error.response.headers.get("retry-after", "")
    wait_s = float(asked) if re.fullmatch(r"\d{1,9}(\.\d+)?", asked) else 0
    if status == 429:
        hint = f"Wait {f'{wait_s:.0f} s' if wait_s >= 1 else 'a minute'}, then {TRY_AGAIN}."
        return Transient("rate_limit", message("The account's rate limit was reached"), hint, wait_s)
    if status in (408, 409) or status >= 500:
        return Transient("model", message("The API is not available"), f"Wait a little, then {TRY_AGAIN}.", wait_s)
    hint = "Correct what the server names. If that is one of the messages, start a new chat, without --continue."
    return UsageError("model", message("The API refused the request"), hint)
