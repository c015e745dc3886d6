defmodule NxBridge.Link.PythonTest do
  # Changes the VM's environment variables.
  use ExUnit.Case, async: false

  import ExUnit.CaptureIO

  alias NxBridge.Error
  alias NxBridge.Link.Python

  @moduletag :tmp_dir

  # A machine with an empty cache and nothing on PATH.
  setup %{tmp_dir: tmp_dir} do
    {:ok, %{executable: python}} = Python.resolve([])
    bin = Path.join(tmp_dir, "bin é")
    cache = Path.join(tmp_dir, "cache é")
    File.mkdir_p!(bin)

    changes = %{"PATH" => bin, "NX_BRIDGE_CACHE_DIR" => cache, "NX_BRIDGE_PYTHON" => nil}
    before = for {name, _} <- changes, do: {name, System.get_env(name)}
    on_exit(fn -> System.put_env(before) end)
    System.put_env(changes)

    %{python: python, bin: bin, cache: cache}
  end

  defp command(%{bin: bin}, name, script) do
    path = Path.join(bin, name)
    File.write!(path, "#!/bin/sh\n#{script}\n")
    File.chmod!(path, 0o755)
    path
  end

  # tests/test_install.py runs the real installers. This one writes down what it is asked for.
  defp with_installer(%{python: python} = context) do
    command(context, "python3", ~s(exec "#{python}" "$@"))

    command(context, "uv", """
    PATH=/bin:/usr/bin
    for last; do :; done
    if [ "$1" = venv ]; then mkdir -p "$last/bin" && ln -s "#{python}" "$last/bin/python"; fi
    if [ "$1" = pip ]; then echo "$@" >> "#{context.bin}/installs"; fi
    """)
  end

  defp installs(context) do
    context.bin |> Path.join("installs") |> File.read!() |> String.split("\n", trim: true)
  end

  defp quietly(fun), do: :stderr |> with_io(fun) |> elem(0)

  describe "NX_BRIDGE_PYTHON" do
    test "is used as it is, with the matching source", context do
      System.put_env("NX_BRIDGE_PYTHON", context.python)
      assert {:ok, %{executable: python, env: env}} = Python.resolve([])
      assert python == context.python

      script = "import bridge; print(bridge.__version__, end='')"
      version = to_string(Application.spec(:nx_bridge, :vsn))
      assert System.cmd(python, ["-P", "-c", script], env: env) == {version, 0}
      refute File.exists?(context.cache)
    end

    test "must exist" do
      System.put_env("NX_BRIDGE_PYTHON", "/no/such/python")
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ ~s(NX_BRIDGE_PYTHON is "/no/such/python") and message =~ "3.11 or later"
    end

    test "must be new enough", context do
      System.put_env("NX_BRIDGE_PYTHON", command(context, "old", "echo Python 3.9.18"))
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ "which is Python 3.9:"
    end

    test "must have the sidecar's packages", context do
      bare = command(context, "bare", ~s(exec "#{context.python}" -S "$@"))
      System.put_env("NX_BRIDGE_PYTHON", bare)
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ "pip install 'jax>="
    end
  end

  describe "the private environment" do
    test "is built on first use, with progress, and then reused", context do
      with_installer(context)
      {{:ok, first}, progress} = with_io(:stderr, fn -> Python.resolve([]) end)
      assert progress =~ "installing JAX into #{context.cache}"
      assert String.starts_with?(first.executable, context.cache)

      assert Python.resolve(platform: :cpu) == {:ok, first}
      assert [install] = installs(context)
      assert install =~ "jax>=" and install =~ "orbax"
      refute install =~ "nx-bridge" or install =~ "cuda12"
    end

    test "gets CUDA where there is a GPU", context do
      with_installer(context)
      command(context, "nvidia-smi", "echo 'GPU 0: Example'")
      assert {:ok, _} = quietly(fn -> Python.resolve([]) end)
      assert hd(installs(context)) =~ "jax[cuda12]"
    end

    test "doesn't download CUDA where there is no GPU" do
      assert {:error, %Error{reason: :platform} = error} = Python.resolve(platform: :cuda)
      assert error.message =~ "install NVIDIA's driver, or use :cpu"
    end

    test "needs a Python" do
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ "no Python on PATH" and message =~ "NX_BRIDGE_PYTHON"
    end

    test "names a Python that is too old", context do
      old = command(context, "python3", "echo Python 3.10.4")
      assert {:error, %Error{reason: :python, message: message}} = Python.resolve([])
      assert message =~ "#{old} is Python 3.10"
    end

    test "reports the builder's failure", context do
      with_installer(context)
      File.write!(context.cache, "")
      assert {:error, %Error{reason: :python} = error} = Python.resolve([])
      assert error.message =~ context.cache
    end
  end

  describe "mix nx_bridge.install" do
    test "builds what a later first use takes, without the device", context do
      with_installer(context)
      install = fn -> Mix.Tasks.NxBridge.Install.run(~w(--accelerator cuda)) end
      output = quietly(fn -> capture_io(install) end)

      assert {:ok, %{executable: python}} = Python.resolve([])
      assert output =~ "The cuda environment is ready: #{python}"
      assert [_] = installs(context)
    end

    test "refuses an unknown accelerator" do
      assert_raise Mix.Error, ~r/cpu\|cuda\|tpu.*got: --accelerator gpu/, fn ->
        Mix.Tasks.NxBridge.Install.run(~w(--accelerator gpu))
      end
    end
  end
end
