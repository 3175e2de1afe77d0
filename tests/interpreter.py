"""Makes Triton's interpreter several times faster. It would patch the whole language anew in every nested call."""

from triton.runtime import interpreter

patched = set()
run = interpreter.InterpretedFunction.run


def launch(self, *args, **options):
    patched.clear()  # the last launch undid its patches
    return run(self, *args, **options)


def nested_call(self, *args, **kwargs):
    if self.fn.__module__ not in patched:
        patched.add(self.fn.__module__)
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*args, **kwargs)


interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__ = launch, nested_call
