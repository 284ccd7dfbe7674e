"""The rule for the KV cache's size."""

from genexp.backends.batching import cache_size

GB = 1 << 30
QWEN3_8B_TOKEN = 144 << 10
REASONING = {"on_gpu": True, "requests": 1000, "prompt_tokens": 100, "max_new_tokens": 32768}


def test_a_high_limit_costs_no_rows_while_answers_are_short():
    size = cache_size(64 * GB, QWEN3_8B_TOKEN, **REASONING)
    assert 50 * GB < size.bytes < 54 * GB
    assert (size.rows, size.rows_at_limit) == (512, 11)


def test_the_cache_is_no_larger_than_its_rows_can_fill():
    size = cache_size(64 * GB, QWEN3_8B_TOKEN, **REASONING | {"requests": 9, "max_new_tokens": 32})
    assert size == (10 * 256 * QWEN3_8B_TOKEN, 9, 9)


def test_a_limit_that_the_memory_cannot_hold_still_leaves_room_to_work():
    size = cache_size(4 * GB, QWEN3_8B_TOKEN, **REASONING)
    assert size.bytes <= 3 * GB
    assert (size.rows, size.rows_at_limit) == (84, 0)


def test_a_reproducible_cache_ignores_the_free_memory():
    sizes = {cache_size(free * GB, QWEN3_8B_TOKEN, **REASONING, fixed_total=80 * GB) for free in (1, 20, 64)}
    assert len(sizes) == 1


def test_a_cpu_keeps_its_cache_small():
    size = cache_size(500 * GB, 45 << 10, **REASONING | {"on_gpu": False, "max_new_tokens": 256})
    assert 380 << 20 < size.bytes <= 384 << 20
