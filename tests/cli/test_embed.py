import json

import numpy as np

import gemlet


def test_arguments_and_lines_give_the_vectors_of_python(cli, tiny_embedder):
    folder, texts = tiny_embedder("embeddinggemma2").folder, ["rent", "", "违约金"]
    expected = gemlet.load_embedder(folder).embed(texts, "query", 32)
    options = "-m", folder, "--kind", "query", "--dimensions", 32
    for printed in (cli("embed", *texts, *options), cli("embed", *options, given="rent\r\n\n违约金\n")):
        assert (
            np.array([json.loads(line) for line in printed.out.splitlines()], np.float32).tobytes()
            == expected.tobytes()
        )
    found = cli.json("embed", "rent", *options)
    assert (found["text"], found["model"], len(found["embedding"])) == ("rent", folder.name, 32)
    assert "no prompt called" in cli.error("embed", "-m", folder, "--kind", "poem")
