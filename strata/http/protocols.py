"""The routes of OpenAI's and Anthropic's protocols."""

from aiohttp import web

from strata.http.chat_completions import chat_completions
from strata.http.completions import completions

PROTOCOL_ROUTES = [
    web.post("/v1/completions", completions),
    web.post("/v1/chat/completions", chat_completions),
    web.post("/chat/completions", chat_completions),
]
