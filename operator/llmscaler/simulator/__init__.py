"""Replays a trace against modelled engines, through the rules that the cluster runs."""
