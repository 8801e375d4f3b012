"""A RUN folder: how it is made, continued, read and checked."""
