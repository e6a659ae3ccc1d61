"""Chunking, BM25 analysis and language detection."""
