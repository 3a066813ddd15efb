"""The target of a forked search process. Unlike a test module, it does not import torch."""

import signal

import sr_moo
import sr_moo.api.search  # imported once, in the fork server


def run_interruptible_search(**settings):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    sr_moo.search(verbose=False, **settings)
