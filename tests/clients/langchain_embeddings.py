"""LangChain's OpenAIEmbeddings. Run by tests/it/host/clients.rs, which names a copy of OpenAI's vocabulary."""

import hashlib
import os
import shutil
import sys

import numpy as np
import requests
import tiktoken
from checks import client, post, refusal, run_checks, url
from langchain_openai import OpenAIEmbeddings

# tiktoken's cache names a file by the hash of where it is downloaded from.
os.environ["TIKTOKEN_CACHE_DIR"] = os.getcwd()
source = b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"
shutil.copy(sys.argv[2], hashlib.sha1(source).hexdigest())
SETTINGS = {"model": "embed", "base_url": f"{url}/v1", "api_key": "unused"}
TEXTS = [
    "a",
    "Hello world",
    "The cat sat on the mat.",
    "Łódź 🔥 日本語" * 100,
    "It is a small town in the north of the country. " * 40,
]


def embedding(given: object, **fields: object) -> list[float]:
    return client.embeddings.create(model="embed", input=given, **fields).data[0].embedding


def check_its_default_is_refused_with_the_remedy() -> None:
    for texts in [*([text] for text in TEXTS), TEXTS]:
        for settings in [{}, {"embedding_ctx_length": 7}]:
            error = refusal(OpenAIEmbeddings(**SETTINGS, **settings).embed_documents, texts=texts)
            assert "check_embedding_ctx_length=False" in error.message, (texts, settings, error.message)
    found = OpenAIEmbeddings(**SETTINGS, check_embedding_ctx_length=False).embed_query(TEXTS[2])
    assert np.allclose(found, embedding(TEXTS[2]), atol=1e-4)


def check_the_models_own_ids_are_embedded() -> None:
    ids, expected = post("/tokenize", prompt=TEXTS[2])["tokens"], embedding(TEXTS[2])
    assert np.allclose(embedding(ids), expected, atol=1e-4)
    assert np.allclose(embedding([ids], extra_body={"vocabulary": "model"}), expected, atol=1e-4)
    answer = requests.post(f"{url}/v1/embeddings", json={"model": "embed", "input": [ids]}, timeout=60)
    assert np.allclose(answer.json()["data"][0]["embedding"], expected, atol=1e-4)
    foreign = tiktoken.get_encoding("cl100k_base").encode(TEXTS[4])
    assert (
        requests.post(f"{url}/v1/embeddings", json={"model": "embed", "input": [foreign]}, timeout=60).status_code
        == 400
    )


run_checks(globals())
