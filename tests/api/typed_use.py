"""What a user's type checker sees. mypy checks this file with the source; nothing runs it."""

from typing import Any, assert_type

import gemlet


class Person: ...


async def parsed_has_the_type_of_the_schema(model: gemlet.Model) -> None:
    assert_type(model.chat("hi", schema=Person).parsed, Person | None)
    assert_type(model.chat_stream("hi", schema=Person).reply.parsed, Person | None)
    assert_type((await model.achat("hi", schema=Person)).parsed, Person | None)
    assert_type(await model.achat_stream("hi", schema=Person), gemlet.Stream[Person])
    assert_type(model.chat("hi", schema={"type": "string"}), gemlet.Reply[Any])


async def a_list_of_prompts_gives_a_list_of_replies(model: gemlet.Model) -> None:
    assert_type(model.generate("a"), gemlet.Reply[Any])
    assert_type(model.generate([1, 2], schema=Person), gemlet.Reply[Person])
    assert_type(model.generate(["a", "b"], schema=Person), list[gemlet.Reply[Person]])
    assert_type(await model.agenerate([[1], [2]]), list[gemlet.Reply[Any]])
    assert_type(model.chat([{"role": "user", "content": "a"}]), gemlet.Reply[Any])
    assert_type(model.chat([[{"role": "user", "content": "a"}]]), list[gemlet.Reply[Any]])
