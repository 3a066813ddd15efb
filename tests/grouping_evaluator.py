"""A fake evaluator of groups. Workers import this module, which needs no torch."""

from dataclasses import replace

from helpers import FakeEvaluator


class GroupingEvaluator(FakeEvaluator):
    def group_size(self, devices):
        return 3

    def evaluate_group(self, requests):
        if any(request.architecture.chain == "S_9_8_8" for request in requests):
            raise MemoryError
        return [replace(self.evaluate(request), cause=f"one of {len(requests)}") for request in requests]
