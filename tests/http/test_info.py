import pytest

from tests.http.scripted import BOS, CONTEXT, END, VOCAB


async def test_health_and_requests_while_loading(api):
    api.loading.service = None
    assert (await api.get("/health"))[0] == 503
    assert (await api.chat(503))["error"]["type"] == "unavailable_error"
    api.loading.service = api.service
    assert await api.get("/health") == (200, {"status": "ok"})


async def test_models(sdk):
    [model] = [model async for model in sdk.models.list()]
    assert (model.id, model.max_model_len, model.context_length) == ("bytes", CONTEXT, CONTEXT)
    assert model.meta == {"n_ctx": CONTEXT, "n_ctx_train": 4 * CONTEXT, "n_vocab": VOCAB}
    assert await sdk.models.retrieve("owner/other") == model


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"content": "a<|im_end|>"}, [97, END]),
        ({"content": "a", "add_special": True}, [BOS, 97]),
        ({"content": "<s>", "parse_special": False}, list(b"<s>")),
        (
            {"content": "aé", "with_pieces": True},
            [{"id": 97, "piece": "a"}, {"id": 0xC3, "piece": [0xC3]}, {"id": 0xA9, "piece": [0xA9]}],
        ),
    ],
)
async def test_tokenize(api, body, tokens):
    assert await api.post("/tokenize", **body) == {"tokens": tokens}


async def test_detokenize(api):
    assert await api.post("/detokenize", tokens=[*"日".encode(), END]) == {"content": "日<|im_end|>"}
    assert (await api.post("/detokenize", 400, tokens=[VOCAB]))["error"]["param"] == "tokens"


@pytest.mark.parametrize(("path", "expected"), [("/v1/embeddings", 404), ("/v1/completions", 405)])
async def test_a_wrong_route_has_the_usual_error_shape(api, path, expected):
    status, body = await api.get(path)
    assert status == expected and path in body["error"]["message"]
