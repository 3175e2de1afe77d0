"""Makes Triton's interpreter several times faster, by leaving out work that has no effect."""

from triton.runtime import interpreter

# It would check every integer operation for overflow, and then drop the verdict since `debug` is off.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)

patched = set()
run = interpreter.InterpretedFunction.run


def launch(self, *args, **options):
    patched.clear()  # the last launch undid its patches
    return run(self, *args, **options)


def nested_call(self, *args, **kwargs):
    """It would patch the whole language anew in every call."""
    if self.fn.__module__ not in patched:
        patched.add(self.fn.__module__)
        interpreter._patch_lang(self.fn)
    return self.rewrite()(*args, **kwargs)


interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__ = launch, nested_call
