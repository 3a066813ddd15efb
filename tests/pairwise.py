"""A seeded generator of option combinations that contain every pair of values."""

import random
from collections import Counter
from itertools import combinations, product

_MAX_REPAIRS, _GREEDY_PASSES = 4, 2


def list_pairs(row):
    return set(combinations(row.items(), 2))


def list_all_pairs(factors):
    options = [[(name, value) for value in values] for name, values in factors.items()]
    return [pair for first, second in combinations(options, 2) for pair in product(first, second)]


def find_errors(rules, row):
    """Return the message patterns in `rules` whose conditions hold for `row`."""
    return [pattern for pattern, is_violated in rules.items() if is_violated(row)]


def describe_row(factors, row):
    """Return the options in `row` that differ from the first value in `factors`."""
    return " ".join(f"{name}={value}" for name, value in row.items() if value != factors[name][0])


def _repair_row(factors, rules, row, fixed_names):
    """Change options outside `fixed_names` until `row` violates no rule. Return None if that fails."""
    candidates = [row]
    for _ in range(_MAX_REPAIRS):
        if not find_errors(rules, candidates[0]):
            return candidates[0]
        neighbors = []
        for current in candidates:
            errors = set(find_errors(rules, current))
            changes = ({name: value} for name in factors if name not in fixed_names for value in factors[name])
            for neighbor in (current | change for change in changes):
                if any(not rules[pattern](neighbor) for pattern in errors):
                    neighbors.append(neighbor)
        candidates = sorted(neighbors, key=lambda neighbor: len(find_errors(rules, neighbor)))[:3]
        if not candidates:
            break
    return None


def _find_violating_row(default_row, pairs, is_violated):
    """Return a row for which `is_violated` holds, and which differs from `default_row` by one of `pairs`."""
    return next(filter(is_violated, (default_row | dict(pair) for pair in pairs)))


def _move_pair(pair, source_index, rows, pair_counts, rules):
    """Set `pair` in a row other than `source_index`, if one stays valid and loses no pair that only it contains."""
    for index, row in enumerate(rows):
        replaced = {(name, row[name]) for name, value in pair if row[name] != value}
        lost_pairs = ((option, other) for option in replaced for other in row.items())
        if index == source_index or any(pair_counts[lost] + pair_counts[lost[::-1]] == 1 for lost in lost_pairs):
            continue
        if not find_errors(rules, row | dict(pair)):
            rows[index] = row | dict(pair)
            pair_counts.subtract(list_pairs(row))
            pair_counts.update(list_pairs(rows[index]))
            return True
    return False


def _remove_redundant_rows(rows, rules):
    """Remove from `rows` each one whose unique pairs can all be moved into other rows."""
    pair_counts = Counter(pair for row in rows for pair in list_pairs(row))
    for index in reversed(range(len(rows))):
        pairs = list(combinations(rows[index].items(), 2))
        for pair in pairs * _GREEDY_PASSES:  # a move can make another of this row's pairs unique
            if pair_counts[pair] == 1 and not _move_pair(pair, index, rows, pair_counts, rules):
                break
        if all(pair_counts[pair] > 1 for pair in pairs):
            pair_counts.subtract(pairs)
            del rows[index]


def generate_rows(factors, rules, seed):
    """Return valid rows and invalid rows, which together contain every pair of values in `factors`.

    `factors` maps each option to its values, and the first values must form a valid row. `rules` maps the pattern of
    an error message to the condition under which a row is invalid. Since a rejection would mask all other options,
    a pair is left to an invalid row only if no valid row is found for it. Each rule has at least one invalid row.
    """
    rng, default_row = random.Random(seed), {name: values[0] for name, values in factors.items()}
    pairs = list_all_pairs(factors)
    rng.shuffle(pairs)
    uncovered, valid_rows, invalid_rows = set(pairs), [], []
    position = {name: index for index, name in enumerate(factors)}

    def count_new_pairs(row, name):
        option = name, row[name]
        ordered = ((other, option) if position[other[0]] < position[name] else (option, other) for other in row.items())
        return sum(pair in uncovered for pair in ordered)

    for pair in pairs:
        if pair not in uncovered:
            continue
        fixed = dict(pair)
        if (row := _repair_row(factors, rules, default_row | fixed, fixed)) is None:
            invalid_rows.append(default_row | fixed)
            continue
        free_names = [name for name in factors if name not in fixed]
        for name in rng.sample(free_names, len(free_names)) * _GREEDY_PASSES:
            variants = (row | {name: value} for value in factors[name])
            valid_variants = [variant for variant in variants if not find_errors(rules, variant)]
            row = max(valid_variants, key=lambda variant: count_new_pairs(variant, name))
        valid_rows.append(row)
        uncovered -= list_pairs(row)
    _remove_redundant_rows(valid_rows, rules)
    for is_violated in rules.values():
        if not any(map(is_violated, invalid_rows)):
            invalid_rows.append(_find_violating_row(default_row, pairs, is_violated))
    return valid_rows, invalid_rows
