"""Fetch a model's config.json from the Hugging Face hub. A copy on disk could be out of date."""

import os
import re
from functools import lru_cache

from tracer import limits
from tracer.config.files import Data, parse_data, parse_json
from tracer.errors import InputError, quote

_REPOSITORY = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def download_config(repository: str) -> Data:
    if not _REPOSITORY.fullmatch(repository):
        raise InputError(f"{quote(repository)} is no model's name; write hf:org/name")
    hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    url = f"{hub.rstrip('/')}/{repository}/resolve/main/config.json"
    data = parse_data(_fetch(url), parse_json)
    if "model_type" not in data:  # or it would be read as a native config
        raise InputError("its config.json has no model_type, so it is no transformers model")
    return data


@lru_cache(maxsize=64)  # marking a class loads one model many times
def _fetch(url: str) -> str:
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.parse import urlsplit
    from urllib.request import BaseHandler, Request, build_opener

    class Token(BaseHandler):
        """Signs each request to the hub, redirects included, and none to another host."""

        def https_request(self, request: Request) -> Request:
            token = os.environ.get("HF_TOKEN", "").strip()
            if token and urlsplit(request.full_url)[:2] == urlsplit(url)[:2]:
                request.add_unredirected_header("Authorization", f"Bearer {token}")
            return request

        http_request = https_request

    try:
        with build_opener(Token).open(url, timeout=20) as response:
            content: bytes = response.read(limits.FILE_BYTES + 1)
    except HTTPError as error:
        raise InputError(_refusal(error.code)) from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", type(error).__name__)
        raise InputError(
            f"the hub can't be reached ({reason}); check the connection, or give a config.json"
        ) from None
    if len(content) > limits.FILE_BYTES:
        raise InputError(f"its config.json is over the limit of {limits.FILE_BYTES // 2**20} MiB")
    return content.decode("utf-8-sig", errors="replace")


def _refusal(status: int) -> str:
    if status in (401, 403):  # the hub answers so for a name that it doesn't know, too
        return (
            "the hub has no such model, or it is gated; check the name, or accept its terms "
            "and set HF_TOKEN"
        )
    if status == 404:
        return "the hub has no config.json under this name; check it"
    return f"the hub answered with status {status}; try again later"
