from numba.core.caching import _CacheLocator

from hostfactor._compilation import compile_kernel


def test_kernel_compiles_without_a_writable_cache_directory(monkeypatch):
    def raise_permission_error(self):
        raise PermissionError

    monkeypatch.setattr(_CacheLocator, "ensure_cache_path", raise_permission_error)
    kernel = compile_kernel(nogil=True)(lambda x: x + 1)
    assert kernel(1) == 2
    assert kernel.stats.cache_path is None
