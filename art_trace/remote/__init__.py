"""Capture for a store on another host, which an `art-trace proxy` keeps."""
