"""Read and write `.mlpackage` folders, and read `.mlmodelc` folders."""
