"""The planner and the allocator. They only propose: the interlock decides."""
