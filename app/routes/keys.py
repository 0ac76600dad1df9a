"""Routes for creating, listing and revoking API keys."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from app.dependencies import AppStateDep
from app.routes.pagination import DeletionResponse, Page
from finetune.schemas import Schema
from finetune.store.keys import Scope, create_key, list_keys, revoke_key

router = APIRouter(prefix="/v1/keys", tags=["keys"])


class KeyRequest(Schema):
    name: str = Field("", max_length=100)
    scope: Scope = "full"


class KeyView(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    object: Literal["api_key"] = "api_key"
    created_at: int
    name: str
    scope: Scope
    revoked: bool
    key: str | None = Field(None, description="The secret. It is returned only when the key is created.")


@router.post("")
def create_api_key(state: AppStateDep, request: KeyRequest) -> KeyView:
    key, secret = create_key(state.storage, request.name, request.scope)
    state.key_cache.invalidate()
    return KeyView.model_validate(key).model_copy(update={"key": secret})


@router.get("")
def list_api_keys(state: AppStateDep) -> Page[KeyView]:
    return Page(data=[KeyView.model_validate(key) for key in list_keys(state.storage)])


@router.delete("/{key_id}")
def revoke_api_key(state: AppStateDep, key_id: str) -> DeletionResponse:
    revoke_key(state.storage, key_id)
    state.key_cache.invalidate()
    return DeletionResponse(id=key_id, object="api_key")
