"""The parts of `sr_moo.networks.weight_inheritance` that prune and grow a chain of layers."""
