"""The kinds of connection that the contract suite runs against. A site is one store that can be reopened."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import replaydb
from ray_cluster import ray_cluster
from replaydb._transport.shards.placing import Placer
from served import Served


@contextmanager
def local(folder, in_process):
    yield partial(replaydb.open, folder / "store.duckdb", in_process=in_process)


@contextmanager
def tcp(folder):
    with Served(folder) as server:
        yield server.open


@contextmanager
def shards(folder):
    # Dealing starts at the first shard, so that who is evicted does not depend on the ids that earlier tests used.
    with ray_cluster(), mock.patch.object(Placer, "_first_turn", return_value=0):
        import replaydb.ray

        yield partial(replaydb.ray.open, folder / "store", shards=3)


# Each makes, in a folder, a function that opens the same store again and takes `readonly`.
SITES = {
    "in_process": partial(local, in_process=True),
    "owner": partial(local, in_process=False),
    "tcp": tcp,
    "ray": shards,
}

# docs/processes.md lists these differences; tests/connection/shards/test_shards.py tests what holds instead.
NOT_ON_SHARDS = {
    "a capacity below the number of shards is refused": """
        test_a_full_buffer_forgets_its_oldest_rows
        test_the_best_rows_go_last
        test_the_limit_wins_over_keep_best
        test_an_evicted_rows_priority_changes_nothing
        test_the_ledger_outlives_eviction
        test_the_window_holds_the_last_on_policy_records
        test_near_duplicate_answers_before_an_evaluation_is_paid_for
        test_codes_age_out_by_lru_across_a_restart
        test_a_row_with_no_embedding_is_simply_dropped
        test_a_compressed_sample_gives_its_action_score_and_rank
        test_an_action_recorded_again_loses_its_compressed_twin
    """,
    "each shard evicts by itself, and the test names the victims that one store would choose": """
        test_what_counts_as_use
        test_recency_survives_a_restart_and_readonly_handles_leave_it_alone
        test_worst_evicts_unscored_rows_first_and_may_evict_the_newcomer
        test_a_row_found_by_nearest_counts_as_used
    """,
    "each shard rounds its own share of the budget down to whole rows, and the test counts the rows of one": """
        test_staged_rows_count_against_the_budget_and_are_dropped_only_by_a_cap
        test_evicted_rows_are_found_but_never_sampled
        test_new_limits_apply_to_codes_at_once
        test_codes_go_before_the_best_rows_do
    """,
    "a row must fit one shard's share of the budget": """
        test_the_size_that_must_fit_the_budget_is_the_stored_one
        test_codes_make_way_for_a_large_row_and_for_staged_rows
        test_the_outcome_does_not_depend_on_how_adds_travel
    """,
    "one stream lies on one shard, which has only its share of the capacity": """
        test_eviction_is_exact_and_leaves_only_whole_steps
        test_a_stream_carries_on_after_its_earlier_steps_are_evicted
        test_frame_stacks_are_stored_a_frame_at_a_time_and_rebuilt
    """,
    "samples_per_insert is refused": """
        test_the_rate_limit_blocks_whichever_side_is_ahead
        test_the_rate_limit_holds_across_processes
    """,
    "a new row gets the highest priority of its own shard": "test_a_new_row_gets_the_highest_priority_so_far",
    "a seeded draw also depends on which shard has each row": "test_a_seeded_draw_depends_only_on_the_live_rows",
    "order goes by id, and so not by pool": "test_staged_rows_are_durable_and_unseen_until_refresh",
    "by=, weight=, the history's views and its params are refused": """
        test_top_k_ranks_by_an_expression_in_the_goals_direction
        test_sample_draws_in_proportion_to_an_expression
        test_a_search_counts_children_for_its_expressions
        test_sql_compares_parameters_as_numbers
    """,
    "Ray cannot be used after a fork; Ray tasks are tested instead": "test_handles_work_in_other_processes",
}

# By kind: the tests (names without parameters) that do not apply to it, and why.
EXCLUSIONS = {
    "in_process": {
        "test_a_readonly_handle_cannot_write_beside_a_writer": "one in-process handle holds the file alone",
        "test_handles_work_in_other_processes": "one in-process handle holds the file alone",
        "test_eight_processes_pay_for_an_action_once": "one in-process handle holds the file alone",
        "test_the_rate_limit_holds_across_processes": "one in-process handle holds the file alone",
    },
    "ray": {name: reason for reason, names in NOT_ON_SHARDS.items() for name in names.split()},
}
