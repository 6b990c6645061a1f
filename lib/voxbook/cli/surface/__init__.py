"""Segment thin sheets in scroll CT: train a network, predict, postprocess and score."""

import argparse

from voxbook.cli.options import add_commands
from voxbook.cli.surface import clean, generate, predict, score, train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_commands(parser, train, predict, clean, score, generate)
