"""Tests of the scripts that build, package and check the project."""
