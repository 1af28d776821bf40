"""The fused CPU engine. docs/architecture.md explains how its parts fit together.

`lowering` turns a model into the tensors and ops of `graph`, with weights from `packing` and
`fixed_point`. `planner` schedules them, `plan` serializes them, and `runtime` runs the plan.
"""
