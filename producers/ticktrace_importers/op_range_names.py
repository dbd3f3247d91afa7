"""The names that the indexes in MindSpore 2.10's operator ranges stand for."""


def _by_index(names: str) -> dict[int, str]:
    return dict(enumerate(names.split()))


MODULES = _by_index("""
    Default GraphExecutorPy RuntimeFramework PynativeFramework Kernel Python Capture Other
""")
EVENTS = _by_index("""
    Default KernelInfer KernelResize KernelInferAndResize KernelLaunch KernelLaunckCallback
    KernelUpdate KernelPrepareData GraphLaunch InputProcess OutputProcess WaitTaskFinish PreLaunch
    PostLaunch SendOutput MemoryAlloc MemoryFree CopyData StreamSync ProcessMultiStream
    WaitKernelsInferFinish WaitKernelsResizeFinish WaitKernelsLaunchFinish KernelInferInner
    KernelInferDataSync KernelResizeInner KernelLaunchInner BackendGraphRunInner RunOp
    PyNativeFrontendTask PyNativeBackendTask PyNativeDeviceTask PyNativeLaunchTask
    PyNativeBpropTask Wait PyNativeGilAcquire PyNativeCast PyNativeInfer PyNativeOpCompile
    PyNativeGradExpander PyNativeGradUpdateSens PyNativeGradClearTopCell
    PyNativeGradClearAutoGradCell PyBoostInferOutput PyBoostInferByOpDef PyBoostCreateOutputTensor
    PyBoostDeviceTask PyBoostMallocInput PyBoostMallocOutput PyBoostLaunchAclnn PyBoostLaunchAtb
    PyNativeNewGraph PyNativeEndGraph PythonObserved CaptureRunGraph CaptureProcess CaptureCompile
    CaptureGuard AclnnHitCacheStage1 AclnnHitCacheStage2 AclnnMissCacheStage1 AclnnMissCacheStage2
    AclnnUpdateAddress AclnnRunOp RunExpanderFunc EmitOp Execute ReleaseResource NativeFunc
""")
STAGES = _by_index("""
    Default Python Capture RunGraph RunGrad RunOp Asnumpy CompileGradGraph WaitPipeline SyncStream
""")
