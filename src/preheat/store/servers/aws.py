"""Finds the credentials, region and endpoint for S3 where the AWS tools would. obstore reads only variables."""

from __future__ import annotations

import datetime
import os
from collections.abc import Mapping
from typing import Any

from preheat.counters import Cause
from preheat.errors import RemoteFault, StoreError

# botocore renews temporary credentials by itself. This is how often it is given the chance.
_ASK_AGAIN = datetime.timedelta(minutes=10)


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


class AwsSetup:
    """The AWS configuration for one store. Creating it does the imports, and only ``arguments`` can use the network."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._options = dict(options)
        self._profile = self._options.pop("profile", None)
        self._session: Any = None
        named = self._profile or _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE")
        configured = os.path.exists(os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")))
        # botocore is slow to import, and has nothing to add to keys in the environment.
        if named or configured or not _variable("AWS_ACCESS_KEY_ID"):
            try:
                import botocore.session  # type: ignore[import-untyped]
            except ImportError:
                if named:
                    raise StoreError("AWS profiles need boto3: pip install 'preheat[cloud]'") from None
            else:
                self._session = botocore.session.Session(profile=self._profile)

    def arguments(self) -> tuple[dict[str, str], Any]:
        """Returns obstore's configuration, and its credential provider if any."""
        profile = self._profile_settings()
        services = self._session.full_config.get("services", {}).get(profile.get("services"), {}) if profile else {}
        found = {
            "region": _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"),
            "endpoint": _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            or services.get("s3", {}).get("endpoint_url")
            or profile.get("endpoint_url"),
        }
        config = {name: value for name, value in found.items() if value} | self._options
        if "endpoint" in config and _variable("AWS_ENDPOINT_URL_S3"):
            # obstore would let the variable win over the URL's own option.
            config["aws_endpoint_url_s3"] = config["endpoint"]
        unsigned = (config.get("skip_signature") or _variable("AWS_SKIP_SIGNATURE") or "").lower() in ("1", "true")
        if self._session is None or unsigned or "access_key_id" in config:
            return config, None
        self._credentials()
        return config, self._credentials

    def authorities(self) -> str | None:
        """Returns the certificates in ``AWS_CA_BUNDLE``, or else in the profile's ``ca_bundle``, as PEM."""
        if not (file := _variable("AWS_CA_BUNDLE") or self._profile_settings().get("ca_bundle")):
            return None
        try:
            # A bundle's comments may be in any encoding.
            with open(os.path.expanduser(file), encoding="ascii", errors="ignore") as stream:
                text = stream.read()
        except OSError as error:
            raise StoreError(f"cannot read the AWS CA bundle {file}: {error.strerror}") from None
        if "BEGIN CERTIFICATE" not in text:
            raise StoreError(f"the AWS CA bundle {file} holds no certificate in PEM form")
        return text

    def _profile_settings(self) -> dict[str, Any]:
        try:
            return {} if self._session is None else dict(self._session.get_scoped_config())
        except Exception as error:
            missing = type(error).__name__ == "ProfileNotFound"
            what = f"there is no AWS profile {self._session.profile!r}" if missing else "the AWS files do not parse"
            raise RemoteFault(Cause.CREDENTIALS, f"has no credentials: {what}") from None

    def _credentials(self) -> dict[str, Any]:
        try:
            found = self._session.get_credentials()
            frozen = None if found is None else found.get_frozen_credentials()
        except Exception as error:
            raise RemoteFault(Cause.CREDENTIALS, f"has no credentials: AWS gave {type(error).__name__}") from None
        if frozen is None:
            raise RemoteFault(Cause.CREDENTIALS, "has no credentials: none are set where the AWS tools look")
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + _ASK_AGAIN,
        }


def region_of(bucket: str, endpoint: str | None, timeout: float, authorities: str | None) -> str | None:
    """Returns a bucket's region, or None. S3 names it in its answer to any request, even a refused one."""
    import ssl
    import urllib.error
    import urllib.request

    request = urllib.request.Request(f"{(endpoint or 'https://s3.amazonaws.com').rstrip('/')}/{bucket}", method="HEAD")
    try:
        answer = urllib.request.urlopen(
            request, timeout=timeout, context=ssl.create_default_context(cadata=authorities)
        )
    except urllib.error.HTTPError as refusal:
        answer = refusal
    except OSError:
        return None
    with answer:
        return answer.headers.get("x-amz-bucket-region") or None
