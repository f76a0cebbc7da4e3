"""Timeouts and retries for calls to the Hub."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx2
import tenacity
from huggingface_hub import set_client_factory
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import _http

from ..common.errors import first_line

Result = TypeVar("Result")

HUB_ERRORS = (OSError, ValueError, httpx2.HTTPError)
ATTEMPTS = 4
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


@contextmanager
def hub_timeout() -> Iterator[None]:
    """Give Hub requests a timeout, which they otherwise lack. The user's proxies and certificates are kept."""
    seconds = float(os.environ.get("HF_JEPA_HUB_TIMEOUT", 60))
    make_client = _http._GLOBAL_CLIENT_FACTORY

    def limit(request: httpx2.Request) -> None:
        request.extensions["timeout"] = httpx2.Timeout(seconds).as_dict()

    def make_limited_client() -> httpx2.Client:
        client = make_client()
        client.event_hooks["request"].append(limit)
        return client

    set_client_factory(make_limited_client)
    try:
        yield
    finally:
        set_client_factory(make_client)


def with_retries(call: Callable[[], Result]) -> Result:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_exponential(),
        reraise=True,
    )
    with hub_timeout():
        return retrying(_with_plain_failures, call)


def _with_plain_failures(call: Callable[[], Result]) -> Result:
    """Turn the two failures that the client does not report as network errors into ones that are retried."""
    try:
        return call()
    except json.JSONDecodeError as error:  # The check of a card parses the reply before it looks at the status.
        raise ConnectionError("the reply was not from the Hub's API, as in an outage or behind a proxy.") from error
    except RuntimeError as error:  # An LFS upload wraps whatever went wrong.
        cause = re.sub(r"\?[^\s']+", "", first_line(error.__cause__)) if error.__cause__ else ""  # less URL signatures
        raise ConnectionError(f"{first_line(error)} {cause}".strip()) from error


def status_of(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, OfflineModeIsEnabled):
        return False
    passing = (httpx2.TransportError, ConnectionError, LocalEntryNotFoundError)
    return status_of(error) in TRANSIENT_STATUSES or isinstance(error, passing)
