"""Named methods: a learner, a grouping of the tasks, and the levels that consolidate groups."""
