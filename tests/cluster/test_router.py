from collections import Counter

from gemlet.cluster.router import BLOCK, Router, Target, blocks_of


def text(word, blocks):
    return (f"{word} " * BLOCK * blocks)[: BLOCK * blocks]


def chat(*turns, scope=""):
    return blocks_of({"messages": [{"role": "user", "content": turn} for turn in turns]}, scope)


def test_conversations_spread_out_and_then_stay():
    router, targets, system = Router(), [Target() for _ in range(3)], text("rules", 3)
    first = {user: router.choose(targets, chat(system, text(user, 12))) for user in "abcdef"}
    assert Counter(first.values()) == {0: 2, 1: 2, 2: 2}
    for user in "ffbadce":
        assert router.choose(targets, chat(system, text(user, 12), text("more", 2))) == first[user]


def test_a_system_prompt_of_any_length_does_not_pile_up_load():
    router, targets, system = Router(), [Target() for _ in range(3)], text("rules", 400)
    for user in range(30):
        targets[router.choose(targets, chat(system, f"Question {user}"))].load += 1
        assert max(target.load for target in targets) - min(target.load for target in targets) <= 9
    assert [target.load for target in targets] == [10, 10, 10]


def test_a_request_without_a_prompt_takes_no_turn():
    router, targets, chosen = Router(), [Target(), Target()], []
    for _ in range(4):
        router.choose(targets, None)
        chosen.append(router.choose(targets, []))
    assert chosen == [0, 1, 0, 1]


def test_what_the_model_never_reads_makes_no_difference():
    rules, question = text("rules", 2), text("why", 2)
    marked = {"type": "text", "text": question, "cache_control": {"type": "ephemeral"}}
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1f;"}, {"type": "text", "text": rules}]
    anthropic = {"messages": [{"content": [marked], "role": "user"}], "max_tokens": 5, "system": system}
    responses = {"input": question, "instructions": rules}
    assert blocks_of(anthropic, "") == blocks_of(responses, "") == chat(rules, question)
    assert len(chat(rules, question)) == 4
    assert not set(chat(rules, scope="a")) & set(chat(rules, scope="b"))


def test_token_ids_images_and_odd_values_have_blocks():
    ids = list(range(128))
    assert blocks_of({"prompt": [*ids, 5]}, "") == blocks_of({"prompt": ids}, "") != blocks_of({"prompt": ids[1:]}, "")
    assert len(chat([{"type": "image_url", "image_url": {"url": "data:" + "A" * 10**6}}])) == 4
    assert len(blocks_of({"messages": [None, 1.5, -(10**30), {"content": "\ud800" * BLOCK}]}, "")) == 1


def test_memory_is_bounded_and_prompts_are_forgotten_from_their_ends(monkeypatch):
    monkeypatch.setattr("gemlet.cluster.router._REMEMBERED", 10)
    router, target, old, new = Router(), Target(), chat(text("old", 8)), chat(text("new", 7))
    router.choose([target], old)
    router.choose([target], new)
    assert (target.holds(old), target.holds(new), len(target.held)) == (3, 7, 10)
