"""Measures the planner: a sweep over its candidates, their saved timings, and the fit."""
