"""The kinds of loss, behind `Objective`, and their terms and metrics."""
