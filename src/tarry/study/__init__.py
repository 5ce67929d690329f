"""Experiments that train several models, and tools that look inside one."""
