#!/usr/bin/env bash
# Makes .venv, builds streamcopy into it and runs the demo.
source "$(dirname "$0")/common.sh"
pip install -q .
streamcopy demo
