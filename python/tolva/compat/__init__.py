"""The interfaces of other projects, on tolva."""
