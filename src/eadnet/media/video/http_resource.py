"""Fetching a URL with Python's HTTP client, for the cases in which FFmpeg's own fails."""

import base64
import errno
import http.client
import ssl
import urllib.request
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

_TIMEOUT_S = 5.0


class HttpResource:
    """A readable HTTP or HTTPS response. Every failure is an OSError that omits the URL.

    `options` may hold FFmpeg's byte range, as "offset" and "end_offset".
    """

    def __init__(self, url: str, options: Mapping[str, str] | None = None) -> None:
        request = _build_request(url, options or {})
        try:
            self._response = urllib.request.urlopen(
                request, timeout=_TIMEOUT_S, context=ssl.create_default_context()
            )
        except (OSError, http.client.HTTPException) as error:
            raise _convert_error(error) from None
        # Relative URLs resolve against this one, and inherit its login unless it was redirected.
        self.url: str = url if self._response.url == request.full_url else self._response.url

    def read(self, size: int = -1) -> bytes:
        try:
            return bytes(self._response.read1(size))
        except http.client.HTTPException as error:
            raise _convert_error(error) from None

    def close(self) -> None:
        self._response.close()


def _build_request(url: str, options: Mapping[str, str]) -> urllib.request.Request:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        message = f"its playlist has {parts.scheme}: segments, but only HTTP and HTTPS are read"
        raise OSError(errno.EPROTONOSUPPORT, message)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        credentials = base64.b64encode(unquote(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    if "end_offset" in options:
        last_byte = int(options["end_offset"]) - 1
        request.add_header("Range", f"bytes={options.get('offset', 0)}-{last_byte}")
    return request


def _convert_error(error: Exception) -> OSError:
    cause = getattr(error, "reason", None) or type(error).__name__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return OSError(errno.EIO, "the certificate is not trusted")
    return OSError(errno.EPROTO, f"a request failed ({cause})")
