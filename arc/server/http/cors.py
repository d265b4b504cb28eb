"""Lets pages of the allowed origins call the server from a browser."""

from collections.abc import Collection

from aiohttp import web

_PREFLIGHT_SECONDS = 600


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def cors_headers(request: web.Request, allowed: Collection[str]) -> dict[str, str]:
    """What a reply to this request adds. Without it, a browser withholds the reply from the page."""
    if not allowed:
        return {}
    headers, origin = {"Vary": "Origin"}, request.headers.get("Origin", "")
    if origin not in allowed and "*" not in allowed:
        return headers
    headers["Access-Control-Allow-Origin"] = origin if origin in allowed else "*"
    if not is_preflight(request):
        return headers | {"Access-Control-Expose-Headers": "*"}
    # Not "*", which never covers Authorization.
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return headers | {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
        "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
    }
